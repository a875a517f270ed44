#pragma once

#include <map>
#include <set>
#include <string>

namespace torchd {

// Redirects the library's imports of the symbols in `targets`, and returns the names of all its
// imports. `handle` comes from dlopen. May throw.
std::set<std::string> RedirectImports(void* handle, const std::map<std::string, void*>& targets);

}  // namespace torchd
