# shellcheck shell=bash disable=SC2034,SC2154 # It shares preset, build_dir and root with dev.
# The checks of `./dev check-all`, which reads this file. Each is a function named check_NAME.

slow_checks=(levels arm threads published rwkv soak scaling faults ptx oldest_cuda shared subprojects pip compilers debian)

use_preset() {
  preset=$1
  build_dir=$root/build/$1
}

# doctest succeeds when its filters match nothing.
run_tests() {
  "${emulator[@]}" "$build_dir/tests/backreel_tests" "$@" | tee "$build_dir/last_tests.log" || return
  ! grep -q 'test cases: *0 |' "$build_dir/last_tests.log" || fail "no test matches $*"
}

has_gpu() { nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; }

skip() {
  echo "dev: skipping $*"
  skipped+=("$*")
}

# The quick tests, and each way of using the installed library. It compiles the CUDA code even with no GPU.
test_preset() {
  local preset build_dir
  has_gpu || local CUDAARCHS=${CUDAARCHS:-80}
  use_preset "$1"
  install_missing pkg-config
  configure
  build test_programs
  ctest --test-dir "$build_dir" --output-on-failure --no-tests=error --label-regex 'quick|package'
}

# The CPU's tests at each vector level that this processor has.
check_levels() {
  local level levels=(portable)
  grep -qw avx2 /proc/cpuinfo && levels+=(avx2)
  grep -qw avx512bw /proc/cpuinfo && levels+=(avx512)
  configure
  build backreel_tests
  for level in "${levels[@]}"; do
    echo "== vector level $level, of this processor's: ${levels[*]}"
    BACKREEL_CPU_VECTOR_LEVEL=$level run_tests --test-case='*[cpu]' --test-case-exclude='soak*'
  done
}

# Unpacks Arm's libzip, with what it needs beyond the cross compiler's C library. The system's packages stay as they are.
unpack_arm_libzip() {
  local deb sysroot=$1 apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$1/apt"
    -o "Dir::State=$1/apt" -o Dir::State::Status=/dev/null -o Debug::NoLocking=1)
  [[ ! -e $sysroot/usr/include/zip.h ]] || return 0
  mkdir -p "$sysroot"/apt/{archives,lists}/partial
  "${apt[@]}" update || true
  "${apt[@]}" install --yes --download-only --no-install-recommends libzip-dev || return
  for deb in "$sysroot"/apt/archives/*.deb; do
    [[ ${deb##*/} == lib@(c6|gcc)* ]] || dpkg-deb --extract "$deb" "$sysroot"
  done
}

# Emulated arithmetic is a hundred times slower, which rules out the slow tests.
check_arm() {
  local preset build_dir emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu)
  use_preset aarch64
  install_requirements g++-aarch64-linux-gnu qemu-user
  local sysroot=$build_dir/sysroot
  unpack_arm_libzip "$sysroot" || { skip "arm, which needs libzip-dev for arm64 from apt's sources" && return; }
  emulator+=(-E "LD_LIBRARY_PATH=$sysroot/usr/lib/aarch64-linux-gnu:$sysroot/lib/aarch64-linux-gnu")
  configure
  build backreel_tests
  run_tests --test-case-exclude='*[slow]*' \
    --test-case='attention*,sparse_attention*,indexer*,rope*,gmm*,matmul*,token_shift*,nearest*,knn*,kmeans*,topk*,top-k*,same bits*,elementary*,checksums: they*'
}

# ThreadSanitizer cannot see how GCC's OpenMP orders its own threads, so each of the test's threads works alone.
check_threads() {
  local preset build_dir
  use_preset tsan
  configure
  build backreel_tests
  OMP_NUM_THREADS=1 TSAN_OPTIONS=halt_on_error=1 run_tests --source-file='*stress/threads_test.cpp'
}

# Both published models beside transformers. Granite is fine-tuned with LoRA, so that 16 GB are enough.
check_published() {
  local folder model program scripts=$root/tests/examples/published venv=$root/build/transformers
  install_missing python3-venv libpcre2-dev
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$scripts/requirements.txt"
  configure
  for program in print_tokens write_answers generate finetune neighbours; do build $program; done
  for model in HuggingFaceTB/SmolLM2-135M-Instruct:0 ibm-granite/granite-3.1-1b-a400m-instruct:8; do
    echo "== ${model%:*}"
    find_model "${model%:*}"
    "$venv/bin/python" "$scripts/compare_tokens.py" "$folder" "$build_dir/tests/print_tokens"
    "$venv/bin/python" "$scripts/compare_models.py" "$folder" "$build_dir/tests/write_answers" \
      "$build_dir"/examples/{generate,finetune} --lora "${model#*:}"
    "$venv/bin/python" "$scripts/compare_neighbours.py" "$folder" "$build_dir/examples/neighbours"
  done
}

# RWKV-7's block and op beside flash-linear-attention's.
check_rwkv() {
  has_gpu || { skip "rwkv, which needs a GPU" && return; }
  local scripts=$root/tests/examples/rwkv venv=$root/build/fla
  install_missing python3-venv python3-dev
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$scripts/requirements.txt"
  configure
  build rwkv_answers
  "$venv/bin/python" "$scripts/compare_with_fla.py" "$build_dir/tests/rwkv_answers"
}

check_soak() {
  configure
  build backreel_tests
  run_tests --test-case='soak*'
  has_gpu || skip "the soak on a GPU"
}

check_scaling() {
  configure
  local program
  for program in measure_scaling measure_growth measure_checking; do build $program; done
  "$build_dir/bench/measure_checking" "$build_dir"
  for program in measure_scaling measure_growth; do "$build_dir/bench/$program" --device cpu; done
  has_gpu || { skip "scaling on a GPU" && return; }
  for program in measure_scaling measure_growth; do "$build_dir/bench/$program" --device cuda; done
}

check_faults() {
  install_requirements
  bash "$root/tests/faults/plant_faults.sh" "$root/build/faults-cpu" cpu
  has_gpu || { skip "the faults in GPU kernels" && return; }
  bash "$root/tests/faults/plant_faults.sh" "$root/build/faults-cuda" cuda
}

# What a GPU newer than the build gets. With the driver's compiler off, that build has no code for any GPU.
check_ptx() {
  has_gpu || { skip "ptx, which needs a GPU" && return; }
  local preset build_dir complaint
  use_preset ptx
  configure
  build backreel_tests
  run_tests --test-case='*[cuda]' --test-case-exclude='*[slow]*'
  complaint=$(CUDA_DISABLE_PTX_JIT=1 CUDA_CACHE_DISABLE=1 run_tests --test-case='cumsum*[cuda]') || true
  grep -m 1 -e -DCMAKE_CUDA_ARCHITECTURES= <<<"$complaint" || fail "with no code for the GPU, it said: $complaint"
}

# The oldest toolkit that the manual promises. A mirror that lacks it gives the next that it has.
check_oldest_cuda() {
  command -v micromamba >/dev/null || { skip "oldest_cuda, which needs micromamba" && return; }
  [[ $HOSTTYPE == x86_64 ]] || { skip "oldest_cuda, which needs x86-64" && return; }
  local preset build_dir toolkit=$root/build/oldest-cuda-toolkit
  local version
  for version in 12.5 12.6 12.8; do
    [[ -x $toolkit/bin/nvcc ]] || micromamba create --yes --quiet --prefix "$toolkit" --channel conda-forge \
      "cuda-version=$version" cuda-nvcc-impl cuda-cudart-static cuda-driver-dev cuda-nvtx-dev libcublas-dev || true
  done
  "$toolkit/bin/nvcc" --version | grep release
  use_preset oldest-cuda
  configure
  build backreel_tests
  has_gpu || { skip "running what the oldest CUDA built" && return; }
  run_tests --test-case='*[cuda]' --test-case-exclude='*[slow]*'
}

check_shared() { test_preset shared; }

# Unoptimised the library builds quickly. The second parent wants shared libraries and hides its own symbols, and gets
# CUDA where there is nvcc.
check_subprojects() {
  local use=(bash "$root/tests/package/use_from_outside.sh") quickly=(-G Ninja -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-O0)
  install_requirements git
  "${use[@]}" fetch_content cmake "$root" "" "${quickly[@]}" -DBACKREEL_CUDA=OFF
  "${use[@]}" add_subdirectory cmake "$root" "" "${quickly[@]}" -DBUILD_SHARED_LIBS=ON -DCMAKE_CXX_VISIBILITY_PRESET=hidden \
    -DBACKREEL_UNOPTIMIZED_KERNELS=ON -DCMAKE_CUDA_ARCHITECTURES=80 -DCMAKE_CUDA_FLAGS_DEBUG=
}

check_pip() {
  local way
  install_requirements git python3-venv python3-dev
  for way in folder git; do BACKREEL_CUDA=OFF bash "$root/tests/package/use_by_pip.sh" $way "$root"; done
  CUDAARCHS=${CUDAARCHS:-$(present_architectures | grep . || echo 80)} bash "$root/tests/package/use_by_pip.sh" wheel "$root"
}

# GCC with CUDA is what ./dev test builds.
check_compilers() {
  test_preset cpu
  install_requirements clang-22 libomp-22-dev
  test_preset clang-cpu
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] || { skip "Clang with CUDA" && return; }
  test_preset clang
}

check_debian() {
  ((EUID == 0)) || { skip "debian, which needs root" && return; }
  install_missing debootstrap git
  bash "$root/tests/package/use_on_bare_debian.sh" "$root"
}

run_slow_checks() {
  local check skipped=() emulator=()
  (($# > 0)) || set -- "${slow_checks[@]}"
  for check; do
    [[ " ${slow_checks[*]} " == *" $check "* ]] || fail "check-all knows ${slow_checks[*]}, but not '$check'"
  done
  for check; do
    echo "== $check"
    "check_$check"
  done
  echo "dev: no failure in: $*"
  for check in "${skipped[@]}"; do echo "dev: skipped: $check"; done
}
