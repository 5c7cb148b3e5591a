kvlane_part(weights
  SOURCES inspect.cc linear.cc quantize.cc shard.cc update.cc
          read/checkpoint.cc read/safetensors.cc read/source.cc read/warnings.cc
          plan/blueprint.cc plan/config.cc plan/defaults.cc plan/dialects.cc plan/families.cc
          plan/formats.cc plan/layers.cc plan/layout.cc plan/model.cc plan/modules.cc
          plan/name_list.cc plan/names.cc plan/outlines.cc plan/request.cc plan/scales.cc
          plan/tied_head.cc
          load/arrivals.cc load/gpu_band_writer.cc load/host_band_writer.cc load/intake.cc
          load/kv_scales.cc load/loader.cc load/band_writer.cc load/bands.cc
          store/shard_file.cc store/storage.cc store/stored_member.cc
          write/description.cc write/output_writer.cc write/outputs.cc write/side_files.cc
  USES core device io kernels memory
  LIBRARIES nlohmann_json::nlohmann_json PkgConfig::libpcre2-8)

# The tables are built once, and optimizing that would take longer than compiling all the rest.
set_source_files_properties(plan/families.cc plan/layers.cc PROPERTIES COMPILE_OPTIONS -O0)
