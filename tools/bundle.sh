# shellcheck shell=bash
# Packs the GPU's tests and benchmarks with every library that they load, but for glibc's.

# make_bundle FOLDER PYTHON_PACKAGE UCX_LIBRARIES. Debian's UCX knows no CUDA, so it takes that one.
make_bundle() {
  local bundle=$1 library
  rm -rf "$bundle"
  mkdir -p "$bundle"/{lib/ucx,lib/openssl,python/kvlane}
  cp build/tests/device_test build/bench/gpu_bench bench/gpu/beside_torch.py bench/weights_load.py \
    tests/gpu/*.py "$bundle"
  cp tools/gpu-check.sh "$bundle/run"
  cp -L "$2"/*.py "$2"/*.so "$bundle/python/kvlane"
  cp -L "$3"/ucx/libuct_{cma,cuda}.so.0 "$bundle/lib/ucx"
  LD_LIBRARY_PATH=$3 ldd "$bundle"/{device_test,gpu_bench} "$bundle"/python/kvlane/*.so |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $3 }' | sort -u |
    while read -r library; do cp -L "$library" "$bundle/lib"; done
  mv "$bundle"/lib/libcrypto.* "$bundle/lib/openssl"
  strip "$bundle"/{device_test,gpu_bench} "$bundle"/python/kvlane/*.so
  tar -C "$(dirname "$bundle")" -czf "$bundle.tar.gz" "$(basename "$bundle")"
  (($(du -sm "$bundle" | cut -f1) < 50)) || die "$bundle has grown to 50 MB"
  say "made $bundle.tar.gz; on a machine with a GPU, unpack it and start its \`run\`"
}
