// Changes one TorchScript object's class. Internal to core/module/script.
#pragma once

#include "ATen/core/ivalue.h"

namespace torchd {

// Gives `object` a private copy of its class, and returns the copy. Clones and sibling layers share
// a class, so adding an attribute to the original would break them. Parents keep running the old
// class's code, which is correct as long as attributes are only added. May throw.
c10::ClassTypePtr GiveOwnClass(c10::ivalue::Object& object);

// Updates each class under `root` to declare its children's actual classes, before saving. May
// throw.
void ReconcileClasses(c10::ivalue::Object& root);

}  // namespace torchd
