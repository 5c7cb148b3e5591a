kvlane_part(io
  SOURCES address.cc file.cc json.cc new_file.cc
  USES core
  LIBRARIES nlohmann_json::nlohmann_json PkgConfig::libpcre2-8)
