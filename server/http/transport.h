// A TCP stream, with or without TLS. Internal to server/http.
#pragma once

#include <boost/asio/ssl/stream.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/access/tls.h"

namespace torchd {

// The names in lower case are those that Asio asks of a stream.
// NOLINTBEGIN(readability-identifier-naming, misc-no-recursion)
class Transport {
 public:
  using executor_type = boost::beast::tcp_stream::executor_type;

  explicit Transport(boost::asio::ip::tcp::socket socket) : tcp_(std::move(socket)) {}

  boost::beast::tcp_stream& tcp() { return tcp_; }
  bool has_tls() const { return tls_ != nullptr; }

  template <typename Handler>
  void StartTls(const TlsIdentity& identity, Handler done) {
    SSL_CTX_up_ref(identity.context.get());
    tls_ = std::make_unique<Tls>(tcp_, context_.emplace(identity.context.get()));
    tls_->async_handshake(Tls::server, std::move(done));
  }

  // Reverts to plain TCP, to answer a client that sent plain HTTP.
  void DropTls() { tls_.reset(); }

  // The names in the client's certificate, if it sent one. An invalid one fails the handshake.
  std::optional<std::vector<std::string>> ClientNames() const {
    const X509* certificate =
        has_tls() ? SSL_get0_peer_certificate(tls_->native_handle()) : nullptr;
    if (certificate == nullptr) return std::nullopt;
    return NamesIn(*certificate);
  }

  executor_type get_executor() { return tcp_.get_executor(); }

  template <typename Buffers, typename Handler>
  void async_read_some(const Buffers& buffers, Handler&& done) {
    has_tls() ? tls_->async_read_some(buffers, std::forward<Handler>(done))
              : tcp_.async_read_some(buffers, std::forward<Handler>(done));
  }

  template <typename Buffers, typename Handler>
  void async_write_some(const Buffers& buffers, Handler&& done) {
    has_tls() ? tls_->async_write_some(buffers, std::forward<Handler>(done))
              : tcp_.async_write_some(buffers, std::forward<Handler>(done));
  }

 private:
  using Tls = boost::asio::ssl::stream<boost::beast::tcp_stream&>;

  boost::beast::tcp_stream tcp_;
  std::optional<boost::asio::ssl::context> context_;
  std::unique_ptr<Tls> tls_;
};
// NOLINTEND(readability-identifier-naming, misc-no-recursion)

}  // namespace torchd
