"""System calls that `os` lacks in a Python built against an old C library, as conda's is."""

import ctypes
import os

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on every architecture
_USER_NAMESPACE = 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(handle: int, number: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, handle, number, 0, 0))))


def enter_user_namespace(descriptor: int) -> None:
    """Gives this process every capability there, and leaves its ids as they are. It must have one thread."""
    _checked(_libc.setns(descriptor, _USER_NAMESPACE))


def copy_file_range(old: int, new: int, position: int, length: int) -> int:
    """Copies to the same position, and gives how many bytes it did: under 2 GiB in one call."""
    at_old, at_new = (ctypes.byref(ctypes.c_int64(position)) for _ in range(2))
    return _checked(_libc.copy_file_range(old, at_old, new, at_new, ctypes.c_size_t(length), 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
