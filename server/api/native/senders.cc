#include "server/api/native/senders.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/transfer/downloads.h"
#include "server/api/native/describe.h"

namespace torchd {
namespace {

constexpr absl::Duration kCancelCheckInterval = absl::Milliseconds(200);

template <typename Response>
absl::Status Send(const Model& model, const Download& download, BlockingWriter<Response>& stream) {
  Response part;
  *part.mutable_version() = DescribeVersion(model, download.record, *model.status());
  ABSL_RETURN_IF_ERROR(stream.Write(part));
  for (const ModelFile& file : download.files) {
    part.mutable_file()->set_name(file.name);
    part.mutable_file()->set_size(static_cast<int64_t>(file.bytes->size()));
    ABSL_RETURN_IF_ERROR(stream.Write(part));
    Sha256 hash;
    ABSL_RETURN_IF_ERROR(ForEachChunk(*file.bytes, [&](std::string_view chunk) {
      hash.Update(chunk);
      part.set_data(chunk);
      return stream.Write(part);
    }));
    part.set_sha256(hash.Finish());
    if (!file.sha256.empty() && part.sha256() != file.sha256)
      return DataLoss("the stored copy of ", Quote(file.name), " is damaged");
    ABSL_RETURN_IF_ERROR(stream.Write(part));
  }
  return absl::OkStatus();
}

// The last `count` stored events of one model, or of all.
absl::StatusOr<std::vector<Event>> History(Registry& registry, std::string_view model,
                                           size_t count) {
  std::vector<std::string> names = {std::string(model)};
  if (model.empty()) {
    ABSL_ASSIGN_OR_RETURN(names, registry.store().ListModels());
  } else {
    ABSL_RETURN_IF_ERROR(registry.Find(model, /*even_deleted=*/true).status());
  }
  std::vector<Event> events;
  for (const std::string& name : names) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Event> own, registry.store().ReadEvents(name, count));
    events.insert(events.end(), own.begin(), own.end());
  }
  if (names.size() > 1) std::ranges::stable_sort(events, {}, &Event::time);
  KeepLast(count, events);
  return events;
}

}  // namespace

absl::Status SendStateDict(Registry& registry, const v1::DownloadStateDictRequest& request,
                           BlockingWriter<v1::DownloadStateDictResponse>& stream) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.model()));
  const DownloadOptions options{request.fitted(),
                                {request.tensors().begin(), request.tensors().end()},
                                {request.files_beside().begin(), request.files_beside().end()},
                                request.with_assets(),
                                {request.names_beside().begin(), request.names_beside().end()}};
  ABSL_ASSIGN_OR_RETURN(const Download download, OpenStateDict(*model, request.version(), options));
  return Send(*model, download, stream);
}

absl::Status SendModule(Registry& registry, const v1::ExportModuleRequest& request,
                        BlockingWriter<v1::ExportModuleResponse>& stream) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, registry.Find(request.model()));
  ABSL_ASSIGN_OR_RETURN(const Download download, ExportModule(*model, request.version()));
  return Send(*model, download, stream);
}

absl::Status SendEvents(Registry& registry, const v1::WatchEventsRequest& request,
                        BlockingWriter<v1::WatchEventsResponse>& stream) {
  if (request.history() < 0) return InvalidArgument("`history` is negative");
  const auto send = [&](const Event& event) {
    v1::WatchEventsResponse response;
    *response.mutable_event() = DescribeEvent(event);
    return stream.Write(response);
  };
  // Take the feed's position before reading the history. A commit is stored before it is announced,
  // so its events may be in both, but cannot be missed.
  uint64_t position = registry.events().position();
  ABSL_ASSIGN_OR_RETURN(std::vector<Event> events,
                        History(registry, request.model(), request.history()));
  std::map<std::string, int64_t> last_stored;
  for (const Event& event : events) {
    last_stored[event.model] = event.generation;
    ABSL_RETURN_IF_ERROR(send(event));
  }
  while (!request.history_only() && !stream.context().IsCancelled()) {
    ABSL_ASSIGN_OR_RETURN(events, registry.events().Wait(position, kCancelCheckInterval));
    for (const Event& event : events) {
      if (!request.model().empty() && event.model != request.model()) continue;
      if (event.generation != 0 && event.generation <= last_stored[event.model]) continue;
      ABSL_RETURN_IF_ERROR(send(event));
    }
  }
  return absl::OkStatus();
}

}  // namespace torchd
