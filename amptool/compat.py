"""Every difference between JAX versions, and every use of what JAX leaves undocumented."""

import jax

# Before this version, Mosaic GPU kernels take no refs and have no public interpreter.
HAS_MOSAIC_KERNELS = jax.__version_info__ >= (0, 11, 2)
