kvlane_part(feed
  SOURCES answer.cc array.cc box.cc box_reads.cc catalog.cc changes.cc cut.cc cutting.cc
          delivery.cc gpu_cutting.cc holdings.cc need.cc offer.cc parcels.cc places.cc
          reader.cc shard_holdings.cc shard_pull.cc words.cc
  USES agent cache core device kernels protocol weights
  LIBRARIES Boost::headers nlohmann_json::nlohmann_json prometheus-cpp::core)
