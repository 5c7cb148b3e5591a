#include "weights/plan/request.h"

#include "core/error.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "weights/plan/choice.h"

namespace kvlane::weights {

Result<int> count_threads(int asked) {
  KVLANE_TRY(check_range("threads", asked, 0, kMaxThreads));
  return asked == 0 ? default_threads() : asked;
}

Result<Request> Request::parse(const ShardOptions& options) {
  Request request;
  request.ranks = {options.tp_rank.value_or(0), options.tp_size.value_or(1),
                   options.ep_rank.value_or(0), options.ep_size.value_or(1)};
  request.quantize = !options.quantization.empty();
  if (request.quantize && options.quantization != "fp8") {
    KVLANE_ASSIGN(request.granularity,
                  choose<Granularity>("quantization", options.quantization, kQuantizationNames));
  }
  KVLANE_TRY(within("ignore", request.ignore.add(options.ignore)));
  KVLANE_ASSIGN(request.execution,
                choose<Execution>("execution", options.execution, kExecutionNames));
  KVLANE_ASSIGN(request.layout, choose<LayoutKind>("layout", options.layout, kLayoutNames));
  request.compute_capability = options.compute_capability;
  KVLANE_TRY(check_range("compute_capability, as 86 for 8.6,",
                         options.compute_capability.value_or(90), 20, 999));
  request.fp8_dtype = options.fp8_dtype.value_or(DType::float8_e4m3fn);
  if (request.fp8_dtype != DType::float8_e4m3fn && request.fp8_dtype != DType::float8_e4m3fnuz) {
    return fail(ErrorKind::unsupported,
                "fp8_dtype must be float8_e4m3fn or float8_e4m3fnuz, not {}",
                name(request.fp8_dtype));
  }
  KVLANE_TRY(check_label("version", options.version.value_or("")));
  KVLANE_TRY(count_threads(options.threads));
  return request;
}

}  // namespace kvlane::weights
