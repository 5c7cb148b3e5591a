kvlane_require(tomlplusplus libtomlplusplus-dev)

# It moves KV and weights through the public API alone.
kvlane_part(server COLD
  SOURCES answer_text.cc fields.cc hand_offs.cc http.cc metrics.cc options.cc reply.cc request.cc
          sampler.cc scheduler.cc serve.cc service.cc update.cc
  USES core io kernels model options
  LIBRARIES kvlane::kvlane Boost::headers nlohmann_json::nlohmann_json OpenSSL::Crypto
            prometheus-cpp::core tomlplusplus::tomlplusplus)
# It walks the vocabulary for each token.
set_source_files_properties(sampler.cc PROPERTIES COMPILE_OPTIONS -O3)
