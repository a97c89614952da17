"""A small language of explicit vectors and raw pointers, embedded in Numba, and its compiler. It knows no norm."""
