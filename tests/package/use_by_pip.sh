#!/usr/bin/env bash
# Installs the Python package in a fresh environment outside the checkout, and runs its tests there.
# Usage: use_by_pip.sh folder|git|wheel SOURCE_DIR. PYTHON names the interpreter, and WHEEL_PYTHON another that builds the wheel.
set -euo pipefail
way=$1
source_dir=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1

case $way in
  folder) package=$source_dir ;;
  git) package=git+file://$source_dir ;;
  wheel)
    "${WHEEL_PYTHON:-${PYTHON:-python3}}" -m venv builder
    builder/bin/pip install build
    # By way of a source archive, which must therefore be complete.
    builder/bin/python -m build --outdir dist "$source_dir" >build.log || { tail -n 50 build.log && exit 1; }
    package=$(echo dist/*.whl)
    ls -l "$package"
    ;;
  *) echo "There is no way '$way'." >&2 && exit 2 ;;
esac

"${PYTHON:-python3}" -m venv fresh
fresh/bin/pip install "$package"
fresh/bin/python -c '
import importlib.metadata, pathlib, backreel
assert backreel.__version__ == importlib.metadata.version("backreel")
assert (pathlib.Path(backreel.__file__).parent / "_core" / "__init__.pyi").exists()
print(backreel.__file__, backreel.tensor([1, 2]) * 2)'
fresh/bin/pip install pytest
fresh/bin/python -m pytest -q -o "cache_dir=$work/cache" "$source_dir/tests/python"
