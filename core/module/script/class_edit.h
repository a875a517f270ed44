// Changes one TorchScript object's class. Internal to core/module/script.
#pragma once

#include "ATen/core/ivalue.h"

namespace torchd {

// Clones and sibling layers share a class, and an attribute added to it would break them. This
// gives `object` a copy of its class, in place, and returns that. Parents go on running the code of
// the old one, which is right as long as attributes are only added. May throw.
c10::ClassTypePtr GiveOwnClass(c10::ivalue::Object& object);

// Makes each class under `root` name the classes that its children now have, as a file must. May
// throw.
void ReconcileClasses(c10::ivalue::Object& root);

}  // namespace torchd
