#!/usr/bin/env bash
# Set up FOLDER/python: Python for Windows, with TDML's dependencies, under Wine.
#
#     install_wine.sh FOLDER
#
# It needs micromamba, a $PYTHON that has pip, and Debian's PACKAGES. It installs nothing outside
# FOLDER.
set -euo pipefail

VERSION=3.11
PACKAGES=(wine wine64 binutils-mingw-w64-x86-64)

python=${PYTHON:-python3}
root=$(realpath "$(dirname "$0")/../..")
if ! hash wine x86_64-w64-mingw32-ld; then
  echo "Run: apt-get install --no-install-recommends ${PACKAGES[*]}" >&2
  exit 1
fi
rm -rf "$1"
mkdir -p "$1"
folder=$(realpath "$1")

micromamba create --yes --quiet --platform win-64 --prefix "$folder/windows" \
  --override-channels --channel conda-forge "python=$VERSION"

# `pip --platform` would still read each requirement's marker for Linux, and uv reads it for Windows.
"$python" -m pip install --quiet --target "$folder/uv" uv
"$folder/uv/bin/uv" pip install --quiet --no-cache --python "$python" --only-binary :all: \
  --python-platform x86_64-pc-windows-msvc --python-version "$VERSION" \
  --target "$folder/windows/Lib/site-packages" \
  --constraint "$root/constraints.txt" --requirements "$root/pyproject.toml"

# Rust libraries take random bytes from a DLL that Wine 8 lacks. This one passes the call on.
printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/prng.def"
x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/windows/bcryptprimitives.dll" "$folder/prng.def"

cat >"$folder/python" <<'END'
#!/bin/sh
here=$(dirname "$(realpath "$0")")
unset PYTHONDONTWRITEBYTECODE
export WINEPREFIX="$here/prefix" WINEDEBUG="${WINEDEBUG:--all}" WINEPATH="Z:$here/windows/Library/bin"
# Wine's own C runtime lacks functions that NumPy calls, and Python comes with Microsoft's.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
# Wine 8 lacks a call with which Intel OpenMP, in PyTorch, would place its threads.
export KMP_AFFINITY=disabled
export PYTHONPATH="$(echo "Z:${PYTHONPATH:-.}" | sed 's|:/|;Z:/|2g')"
exec wine "$here/windows/python.exe" "$@"
END
chmod +x "$folder/python"
WINEPREFIX="$folder/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
