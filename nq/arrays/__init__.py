"""`QArray`, and the operations that create, multiply and index it."""
