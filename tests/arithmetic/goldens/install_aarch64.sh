#!/usr/bin/env bash
# Set up FOLDER/python: Debian's aarch64 Python, with PyTorch, under qemu.
#
#     install_aarch64.sh FOLDER
#
# It needs Debian 12, and a $PYTHON that has pip and PyTorch. It needs no root, and installs nothing
# outside FOLDER.
set -euo pipefail

# PyPI's aarch64 wheels are CUDA builds from 2.11 on, which take gigabytes.
TORCH=2.9.1
VERSION=3.11
# What the round code and the judge import. constraints.txt pins them.
PACKAGES=(blake3 coincurve 'eth-hash[pycryptodome]' eth-keys msgspec numpy sympy)

python=${PYTHON:-python3}
constraints=$(realpath "$(dirname "$0")/../../../constraints.txt")
rm -rf "$1"
mkdir -p "$1"/apt/{lists/partial,archives/partial} "$1"/{root,site}
folder=$(realpath "$1")

apt_get() {
  apt-get -qq -o APT::Architecture="$1" -o APT::Architectures="$1" -o Acquire::Languages=none \
    -o Dir::State::Lists="$folder/apt/lists" -o Dir::State::status=/dev/null \
    -o Dir::Cache="$folder/apt" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "${@:2}"
}

install_debian_packages() {
  local host package
  host=$(dpkg --print-architecture)
  cd "$folder/apt"
  apt_get "$host" update
  apt_get "$host" download qemu-user-static
  # The package holds 30 emulators, and tar stops reading once it has this one.
  tar -x -C "$folder" --occurrence --strip-components 3 ./usr/bin/qemu-aarch64-static \
    < <(dpkg-deb --fsys-tarfile qemu-user-static_*.deb 2>/dev/null)
  apt_get arm64 update
  apt_get arm64 install -y --download-only --no-install-recommends "python$VERSION" libstdc++6
  for package in archives/*.deb; do
    dpkg-deb --extract "$package" "$folder/root"
  done
}

pip_for_aarch64() {
  "$python" -m pip "$@" --quiet --only-binary :all: --python-version "$VERSION" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
}

# Bytecode is the same on any processor, and compiling it under qemu takes ten times as long.
compile_what_torch_imports() {
  "$python" - "$folder/site" <<'END'
import compileall, pathlib, sys, torch._dynamo

for name in list(sys.modules):
    path = pathlib.Path(sys.argv[1], *name.split("."))
    compileall.compile_file(path / "__init__.py" if path.is_dir() else f"{path}.py", quiet=2)
END
}

install_debian_packages &
debian=$!
pip_for_aarch64 install --target "$folder/site" --no-compile --no-deps "torch==$TORCH"
pip_for_aarch64 install --target "$folder/site" --no-compile -c "$constraints" "${PACKAGES[@]}"
compile_what_torch_imports
wait "$debian"
rm -r "$folder/apt"

cat >"$folder/python" <<END
#!/bin/sh
here=\$(dirname "\$(realpath "\$0")")
unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
export PYTHONHOME="\$here/root/usr" PYTHONPATH="\$here/site\${PYTHONPATH:+:\$PYTHONPATH}"
exec "\$here/qemu-aarch64-static" -cpu neoverse-n1 -L "\$here/root" \\
  "\$here/root/usr/bin/python$VERSION" -s "\$@"
END
chmod +x "$folder/python"
