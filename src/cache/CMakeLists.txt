kvlane_part(cache
  SOURCES block_table.cc blocks.cc description.cc local_cache.cc plan.cc selection.cc
  USES kernels memory)
