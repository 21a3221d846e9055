#!/usr/bin/env bash
# The kit must refuse, at compile time, each type and shape of refusals.cu. Usage: refusals.sh NVCC ROOT
set -euo pipefail
source=$(dirname "${BASH_SOURCE[0]}")/refusals.cu
errors=$(! "$1" -std=c++20 --expt-relaxed-constexpr -arch=sm_90a -I"$2" -I"$2/core/include" -ptx -o /dev/null "$source" 2>&1)
count=0
while IFS=: read -r line text; do
  grep -qF -- "${text##*// error: }" <<<"$errors" && grep -qE "refusals.cu[(]${line}[)]|line $line of .*refusals.cu" <<<"$errors" &&
    count=$((count + 1)) && continue
  printf 'Line %s was not refused as it says:\n%s\n' "$line" "$errors" >&2
  exit 1
done < <(grep -n '// error: ' "$source")
echo "$count misuses were refused."
((count > 0))
