"""Makes this process look like Windows to TDML's own modules. Libraries still see the real system.

python -X warn_default_encoding -m tests.windows.imitation MODULE ARGUMENT...
"""

import builtins
import errno
import fcntl
import os
import re
import runpy
import signal
import socket
import stat
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType

OURS = re.compile(r"tdml(_client|_node)?(\.|$)")
MISSING_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
MISSING_NAMES = {
    os: r"""fork\w*|register_at_fork|p(read|write)v?|readv|writev|sendfile|posix_\w+|sched_\w+|nice
        |[gs]ete?[ug]id|[gs]etpg\w+|setsid|killpg|uname|[lf]?chown|fchmod|fdatasync|sync|lockf
        |f?statvfs|sysconf|getloadavg|mkfifo|openpty|wait[34]?|WNOHANG|symlink
        |O_(DIRECTORY|NOFOLLOW|CLOEXEC|NONBLOCK|D?SYNC|DIRECT|TMPFILE)""",
    signal: r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$)\w+|alarm|pause|pthread_\w+|setitimer",
    socket: r"AF_UNIX|SO_REUSEPORT|TCP_(CORK|QUICKACK|USER_TIMEOUT)|MSG_(DONTWAIT|NOSIGNAL)",
}


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    os.fsync(descriptor)


REPLACED = {os: {"name": "nt", "fsync": fsync}, sys: {"platform": "win32"}}


class AsOnWindows(ModuleType):
    def __init__(self, real):
        vars(self).update(REPLACED.get(real, {}), _real=real)

    def __getattr__(self, name):
        if re.fullmatch(MISSING_NAMES.get(self._real, ""), name, re.VERBOSE):
            raise AttributeError(f"Windows has no {self._real.__name__}.{name}")
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


def import_(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if not (globals and OURS.match(globals.get("__name__") or "")):
        return real(name, globals, locals, fromlist, level)
    if name in MISSING_MODULES:
        raise ModuleNotFoundError(f"Windows has no module {name!r}", name=name)
    module = real(name, globals, locals, fromlist, level)
    return AsOnWindows(module) if module in MISSING_NAMES or module in REPLACED else module


def is_open(path, folder=-1):
    with suppress(OSError):
        wanted = os.lstat(path, dir_fd=None if folder == -1 else folder)
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if stat.S_ISREG(wanted.st_mode) and os.path.samestat(wanted, descriptor.stat()):
                    return True
    return False


def refuse_as_windows_does(event, arguments):
    if event == "open" and isinstance(path := arguments[0], str | Path):
        ours = OURS.match(sys._getframe(1).f_globals.get("__name__", ""))
        if ours and Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied", path)
        if arguments[2] & os.O_CREAT:
            check_name(path)
    elif event == "os.mkdir":
        check_name(arguments[0])
    elif event == "os.rename":
        check_name(arguments[1])
        if is_open(arguments[0]) or is_open(arguments[1]):
            raise PermissionError(errno.EACCES, "Access is denied")
    elif event == "os.remove" and is_open(*arguments):
        raise PermissionError(errno.EACCES, "The file is being used by another process")


def check_name(path):
    if re.search(r'[<>:"|?*]|[. ]$', Path(os.fsdecode(path)).name):
        raise OSError(errno.EINVAL, "Invalid argument", path)


if __name__ == "__main__":
    builtins.__import__ = import_
    sys.addaudithook(refuse_as_windows_does)
    warnings.filterwarnings("error", category=EncodingWarning, module=OURS.pattern)
    threading.TIMEOUT_MAX = 4294967.0
    sys.stdout.reconfigure(encoding="cp1252", errors="strict", newline="\r\n")
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
