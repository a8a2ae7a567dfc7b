"""examples/gpt2.py runs without network access."""

from tests.support import run_python


def test_example_falls_back_to_generated_weights_offline(tmp_path):
    output = run_python("examples/gpt2.py", HF_HUB_OFFLINE=1, HF_HOME=tmp_path)
    assert "using generated weights" in output
    labels = [line.split()[0] for line in output.splitlines()[-5:]]
    assert labels == ["q8_0", "q6_k", "q4_k", "q4_0", "NumPy"]
