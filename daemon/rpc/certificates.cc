#include "daemon/rpc/certificates.h"

#include <openssl/ssl.h>
#include <openssl/x509_vfy.h>

#include <cerrno>
#include <fstream>
#include <memory>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace ndtrace {
namespace {

absl::StatusOr<std::string> ReadPem(const std::filesystem::path& path) {
  std::ostringstream text;
  std::ifstream file(path);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path.string()));
  text << file.rdbuf();
  return text.str();
}

// The result is empty if the certificates are valid.
std::string FaultOfCertificates(const std::filesystem::path& folder) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> tls(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  // Never asks on the terminal.
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char* /*text*/, int /*size*/, int /*use*/, void* /*data*/) { return 0; });
  if (SSL_CTX_load_verify_file(tls.get(), (folder / "ca.crt").c_str()) != 1) return "ca.crt is no PEM certificate";
  if (SSL_CTX_use_certificate_chain_file(tls.get(), (folder / "node.crt").c_str()) != 1) {
    return "node.crt is no PEM certificate";
  }
  if (SSL_CTX_use_PrivateKey_file(tls.get(), (folder / "node.key").c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(tls.get()) != 1) {
    return "node.key is not the unencrypted key of node.crt";
  }
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(tls.get(), &chain);
  const std::unique_ptr<X509_STORE_CTX, decltype(&X509_STORE_CTX_free)> check(X509_STORE_CTX_new(),
                                                                              X509_STORE_CTX_free);
  X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(tls.get()), SSL_CTX_get0_certificate(tls.get()), chain);
  X509_VERIFY_PARAM_set1_host(X509_STORE_CTX_get0_param(check.get()), kPeerCertificateName, 0);
  if (X509_verify_cert(check.get()) == 1) return "";
  return absl::StrCat("node.crt is not a valid certificate from ca.crt for the name ", kPeerCertificateName, " (",
                      X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())), ")");
}

}  // namespace

absl::StatusOr<Certificates> LoadCertificates(const std::filesystem::path& folder) {
  Certificates result;
  NDT_ASSIGN_OR_RETURN(result.authority, ReadPem(folder / "ca.crt"));
  NDT_ASSIGN_OR_RETURN(result.certificate, ReadPem(folder / "node.crt"));
  NDT_ASSIGN_OR_RETURN(result.key, ReadPem(folder / "node.key"));
  const std::string fault = FaultOfCertificates(folder);
  if (fault.empty()) return result;
  return absl::InvalidArgumentError(
      absl::StrCat("in ", folder.string(), ", ", fault, "; make-certificates.sh makes a node's folder"));
}

}  // namespace ndtrace
