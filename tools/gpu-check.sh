#!/usr/bin/env bash
# The GPU bundle's `run`. It exits with 2 if there is no GPU, and with 0 only if all has passed.
# With --weights it times a model's load too, for which Python needs safetensors and ml_dtypes.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PYTHONPATH=$PWD/python
export UCX_NET_DEVICES=lo KVLANE_LOG=${KVLANE_LOG:-error}
unset KVLANE_SECRET KVLANE_SECRET_FILE

./gpu_bench --probe
KVLANE_TEST_GPU=1 ./device_test --gtest_brief=1
./gpu_bench

if ! python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
  echo "left out: python3 has no PyTorch with CUDA"
else
  if python3 -c 'import kvlane' 2>/dev/null; then
    python3 test_torch_cuda.py
    if [[ ${1:-} == --weights ]]; then KVLANE_BENCH_DEVICE=cuda python3 weights_load.py --rounds 3; fi
  else
    echo "left out: kvlane's Python module, which was built for another Python; see KVLANE_GPU_PYTHON"
  fi
  python3 beside_torch.py
fi
echo "the GPU check has passed"
