"""What all public operations share: argument validation, device selection and dense operands."""
