"""From a call to its result: the choice of backend, autograd, and the operators that compilers see."""
