// The HTTP routes that take texts and images. docs/reference/text-and-images.md lists them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "server/access/access.h"
#include "server/api/open_inference/catalog.h"
#include "server/api/tasks/translation.h"
#include "server/http/exchange.h"

namespace torchd::api {

// Thread-safe.
class TaskRoutes {
 public:
  using Path = std::span<const std::string>;

  TaskRoutes(const oip::Catalog& catalog, uint64_t max_body_bytes)
      : catalog_(catalog), max_body_bytes_(max_body_bytes) {}

  // Returns false, and does nothing, if the request is for none of these routes.
  bool Handle(const Caller& caller, Path path, const std::shared_ptr<HttpExchange>& exchange,
              bool is_stopping) const;

  // An error in the shape that the path's clients expect.
  static HttpResponse Refusal(Path path, const absl::Status& error);

 private:
  // All of them if `only` is empty.
  HttpResponse ListModels(const Caller& caller, const std::string& only) const;
  HttpResponse Describe(const Caller& caller, const std::string& name, bool only_health) const;

  const oip::Catalog& catalog_;
  const uint64_t max_body_bytes_;
};

}  // namespace torchd::api
