"""Between the functions and the kernels: argument checks, the choice of backend, autograd and torch.library."""
