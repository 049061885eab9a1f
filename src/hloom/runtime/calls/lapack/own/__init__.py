"""hloom's own routines for matrices that fit in the cache, in place of LAPACK's that call BLAS.

Most calls of OpenBLAS take one lock for the whole process, and its level-2 kernels are slow on short columns.
"""
