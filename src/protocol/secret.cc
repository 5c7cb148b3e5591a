#include "protocol/secret.h"

#include <cstring>
#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "core/error.h"

namespace kvlane::protocol {
namespace {

using Hash = std::array<unsigned char, 32>;

bool sha256(std::string_view text, Hash& hash) {
  return EVP_Digest(text.data(), text.size(), hash.data(), nullptr, EVP_sha256(), nullptr) == 1;
}

bool hmac(std::string_view key, std::string_view text, Hash& hash) {
  return HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
              reinterpret_cast<const unsigned char*>(text.data()), text.size(), hash.data(),
              nullptr) != nullptr;
}

}  // namespace

std::string Secret::sign(std::string_view text) const {
  Hash hash{};
  KVLANE_ASSERT(!bytes_.empty() && hmac(bytes_, text, hash));
  return fmt::format("{:02x}", fmt::join(std::span(hash).first<kSignatureBytes / 2>(), ""));
}

bool Secret::has_signed(std::string_view text, std::string_view signature) const {
  const std::string right = sign(text);
  return signature.size() == right.size() &&
         CRYPTO_memcmp(signature.data(), right.data(), right.size()) == 0;
}

std::array<std::uint64_t, 2> strong_digest(std::string_view text) {
  Hash hash{};
  KVLANE_ASSERT(sha256(text, hash));
  std::array<std::uint64_t, 2> words{};
  std::memcpy(words.data(), hash.data(), sizeof words);
  return words;
}

Result<> check_openssl() {
  Hash hash{};
  if (sha256("text", hash) && hmac("a key of some length", "text", hash)) return {};
  return fail(ErrorKind::io, "OpenSSL can't compute HMAC-SHA-256; check its configuration");
}

std::string openssl_version() { return OpenSSL_version(OPENSSL_VERSION_STRING); }

}  // namespace kvlane::protocol
