#pragma once

#include "core/loading/forms.h"

namespace torchd {

// The inputs on which a lower precision is judged: the config's samples and gates, and the history
// of `recent`. Leaves out those that say nothing about real use, such as zeros that were given only
// to warm the version. May throw. REQUIRES: the version has its plain form.
Expectations RealInputs(const Version& version, const RecentProbes& recent, Prober& prober);

}  // namespace torchd
