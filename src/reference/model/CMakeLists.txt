kvlane_require_pkg_config(openblas libopenblas-dev 0.3.20)
kvlane_require_pkg_config(libutf8proc libutf8proc-dev 2.5)

kvlane_part(model HOT
  SOURCES added_tokens.cc architecture.cc attention.cc blas.cc bpe.cc chat.cc decoder.cc
          generation.cc jinja.cc jinja_expression.cc jinja_values.cc model_files.cc paged_cache.cc
          projection.cc rope.cc splitter.cc tokenizer.cc
  USES core io kernels memory weights
  LIBRARIES nlohmann_json::nlohmann_json PkgConfig::libpcre2-8 PkgConfig::libutf8proc
            PkgConfig::openblas)
