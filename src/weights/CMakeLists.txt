kvlane_part(weights
  SOURCES arrivals.cc blueprint.cc checkpoint.cc config.cc defaults.cc dialects.cc families.cc
          formats.cc
          gpu_streamer.cc host_streamer.cc inspect.cc intake.cc kv_scales.cc layout.cc
          linear.cc loader.cc model.cc modules.cc name_list.cc names.cc outlines.cc request.cc
          safetensors.cc scales.cc shard.cc shard_file.cc source.cc storage.cc stored_part.cc
          streamer.cc tied_head.cc update.cc warnings.cc
  USES core device io kernels memory
  LIBRARIES nlohmann_json::nlohmann_json PkgConfig::libpcre2-8)
