// Internal to core/module/aoti.
#pragma once

#include <map>
#include <set>
#include <string>

namespace torchd {

// Points one library's references to these symbols elsewhere, and returns the names of all that it
// refers to. `handle` is dlopen's. May throw.
std::set<std::string> RedirectImports(void* handle, const std::map<std::string, void*>& targets);

}  // namespace torchd
