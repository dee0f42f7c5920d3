#pragma once

// All that the daemon needs of gRPC 1.51 beyond its public interface. Check it when gRPC is upgraded.

#include <grpcpp/server_context.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/sync_stream.h>

#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "proto/ingest.grpc.pb.h"

namespace ndtrace {

// The Ingest service with its batches left unparsed, which generated code offers only to asynchronous servers.
class UnparsedIngestService : public grpc::Service {
 public:
  using Wire = grpc::ServerReaderWriter<pb::Directive, grpc::ByteBuffer>;

  UnparsedIngestService() {
    AddMethod(new grpc::internal::RpcServiceMethod(
        "/ndtrace.pb.Ingest/Stream", grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<UnparsedIngestService, grpc::ByteBuffer, pb::Directive>(
            std::mem_fn(&UnparsedIngestService::Stream), this)));
  }

  virtual grpc::Status Stream(grpc::ServerContext* context, Wire* wire) = 0;
};

// gRPC names the caller on a socket that it was handed "fd:N", and keeps N open while any call on it lives.
inline std::optional<int> CallerSocket(const grpc::ServerContext& context) {
  int socket = -1;
  return absl::SimpleAtoi(absl::StripPrefix(context.peer(), "fd:"), &socket) ? std::optional(socket) : std::nullopt;
}

// gRPC names a caller over TCP "ipv4:10.1.0.5:4000" or "ipv6:%5Bfd00::5%5D:4000".
inline std::string CallerAddress(const grpc::ServerContext& context) {
  const std::string name = context.peer();
  const size_t begin = name.find(':') + 1;
  return absl::StrReplaceAll(name.substr(begin, name.rfind(':') - begin), {{"%5B", ""}, {"%5D", ""}, {"%25", "%"}});
}

}  // namespace ndtrace
