#include "core/error.h"
#include "device/cuda.h"

namespace kvlane {
namespace {

Error left_out() {
  return fail(
      ErrorKind::unsupported,
      "this kvlane was built without CUDA; build it again with a CUDA Toolkit of 12.0 or later");
}

}  // namespace

Result<std::unique_ptr<Gpu>> open_cuda(int /*index*/) { return left_out(); }

Result<std::vector<std::string>> describe_cuda() { return left_out(); }

Result<std::string> cuda_pci_address(int /*index*/) { return left_out(); }

}  // namespace kvlane
