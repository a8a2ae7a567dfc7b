"""Statistics of a layer's inputs: `Imatrix` and `Covariance`."""
