"""`trimtab run --intercept`: a C library between a job's programs and the CUDA driver.

`library.py` finds the library, and `account.py` is the launcher's side of it. In `native/`, start
at `audit.c`.
"""

#: How a job's processes find its account. `native/account.c` reads it.
ACCOUNT_VARIABLE = "TRIMTAB_INTERCEPT"
LIBRARY_NAME = "libtrimtab_intercept.so"
