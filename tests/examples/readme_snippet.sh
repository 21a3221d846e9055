#!/usr/bin/env bash
# The README's C++ block must be the example that the tests run. Usage: readme_snippet.sh SOURCE_DIR
set -euo pipefail
awk '/^```/ { inside = ($0 == "```cpp"); next } inside' "$1/README.md" | diff - "$1/examples/train_in_20_lines.cpp"
