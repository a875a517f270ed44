#include "server/check/scratch.h"

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string>
#include <system_error>
#include <thread>

#include "core/base/text.h"

namespace torchd {

ScratchFolder::ScratchFolder() {
  const char* parent = std::getenv("TMPDIR");
  std::string name =
      std::filesystem::absolute(parent != nullptr && *parent != '\0' ? parent : "/tmp") /
      "torchd-check-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot make " + Quote(name) + ", in $TMPDIR or /tmp");
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code error;
  std::filesystem::remove_all(path_, error);
}

void KeepTemporaryFilesIn(const ScratchFolder& folder) {
  setenv("TMPDIR", folder.path().c_str(), /*replace=*/1);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals, path = folder.path()] {
    int number = 0;
    sigwait(&signals, &number);
    // Rename the folder first, so that other threads cannot add files while it is being removed.
    const std::filesystem::path doomed = path.native() + ".old";
    std::error_code error;
    std::filesystem::rename(path, doomed, error);
    std::filesystem::remove_all(doomed, error);
    std::_Exit(128 + number);
  }).detach();
}

}  // namespace torchd
