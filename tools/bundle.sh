# shellcheck shell=bash disable=SC2154
# Packs the GPU's tests and benchmarks with every library that they load, but for glibc's.

bundle_pythons=(3.11 3.12 3.13 3.14)

# The module is built once, and needs nanobind's back end for the Python that loads it.
add_python_package() {
  local version wheel backends=$cache/nanobind-backends
  mkdir -p "$1/kvlane"
  cp src/python/kvlane/*.py build/any_python/_core.abi3.so "$1/kvlane"
  for version in "${bundle_pythons[@]}"; do
    "$venv/bin/python" -m pip download --quiet --no-deps --only-binary :all: -d "$backends/$version" \
      --python-version "$version" -r tools/requirements-bundle.txt >&2
    for wheel in "$backends/$version"/*.whl; do "$venv/bin/python" -m zipfile -e "$wheel" "$1"; done
  done
}

# make_bundle FOLDER UCX_LIBRARIES. Debian's UCX knows no CUDA, so it takes that one.
make_bundle() {
  local bundle=$1 library
  rm -rf "$bundle"
  mkdir -p "$bundle"/{gpu_check,lib/ucx,lib/openssl}
  cp build/tests/{device_test,faults_test,fault_peer} build/bench/gpu_bench bench/gpu/*.py bench/weights_load.py \
    tests/gpu/*.py tools/gpu_check/run "$bundle"
  cp tools/gpu_check/*.py "$bundle/gpu_check"
  add_python_package "$bundle/python"
  cp -L "$2"/ucx/libuct_{cma,cuda}.so.0 "$bundle/lib/ucx"
  LD_LIBRARY_PATH=$2 ldd "$bundle"/{device_test,faults_test,fault_peer,gpu_bench} "$bundle"/python/kvlane/*.so |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' | sort -u |
    while read -r library; do cp -L "$library" "$bundle/lib"; done
  mv "$bundle"/lib/libcrypto.* "$bundle/lib/openssl"
  strip "$bundle"/{device_test,faults_test,fault_peer,gpu_bench} "$bundle"/python/kvlane/*.so
  tar -C "$(dirname "$bundle")" -czf "$bundle.tar.gz" "$(basename "$bundle")"
  (($(du -sm "$bundle" | cut -f1) < 50)) || die "$bundle has grown to 50 MB"
  say "made $bundle.tar.gz; on a machine with a GPU, unpack it and start its \`run\`"
}
