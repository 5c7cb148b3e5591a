#!/usr/bin/env bash
# The GPU bundle's `run`. It exits with 2 if there is no GPU, and with 0 only if all tests pass and
# every byte is right. With --weights it times a model's load too, for which Python needs
# safetensors and ml_dtypes.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
export UCX_NET_DEVICES=lo FI_TCP_IFACE=lo KVLANE_LOG=${KVLANE_LOG:-error}
unset KVLANE_SECRET KVLANE_SECRET_FILE

# Python keeps the OpenSSL that it was built for.
program() { LD_LIBRARY_PATH=$PWD/lib:$PWD/lib/openssl:${LD_LIBRARY_PATH:-/nonexistent} "$@"; }
script() { LD_LIBRARY_PATH=$PWD/lib:${LD_LIBRARY_PATH:-/nonexistent} PYTHONPATH=$PWD/python python3 "$@"; }

program ./gpu_bench --probe
KVLANE_TEST_GPU=1 program ./device_test --gtest_brief=1
program ./gpu_bench

if ! python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
  echo "left out: python3 has no PyTorch with CUDA"
else
  suffix=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
  if [[ -e python/kvlane/_core$suffix ]]; then
    script test_torch_cuda.py
    if [[ ${1:-} == --weights ]]; then KVLANE_BENCH_DEVICE=cuda script weights_load.py --rounds 3; fi
  else
    echo "left out: kvlane's Python module, which was built for another Python; see KVLANE_GPU_PYTHON"
  fi
  script beside_torch.py
fi
echo "the GPU check has passed"
