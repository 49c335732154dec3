"""The fork server imports this last. It does once the work that each of a study's processes would repeat."""

import numba

numba.njit(lambda: 0)()  # Numba sets itself up at the first call of any kernel.
