"""Fail if pytest's JUnit report shows that the CUDA or ggml tests did not run.

Usage: python .ci/check_skips.py REPORT.xml
"""

import re
import sys
from xml.etree import ElementTree

REQUIRED_MODULES = {  # each must have tests in the report, none of them skipped
    "tests.cuda.test_compile",
    "tests.cuda.test_simulator",
    "tests.models.planning.test_recipes",
}
MISSING_DEPENDENCY = re.compile(r"could not import '(numba_cuda|llama_cpp|nq\.bench\.ggml)'")


def find_problems(report_path: str) -> list[str]:
    cases = list(ElementTree.parse(report_path).iter("testcase"))
    absent_modules = REQUIRED_MODULES - {case.get("classname") for case in cases}
    problems = [f"{module} ran no test" for module in sorted(absent_modules)]
    for case in cases:
        module, reason = case.get("classname"), case.findtext("skipped")
        if reason is not None and (module in REQUIRED_MODULES or MISSING_DEPENDENCY.search(reason)):
            problems.append(f"{case.get('name')} was skipped: {reason}")
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(find_problems(sys.argv[1])) or None)
