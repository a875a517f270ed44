# Writes the files beside it with R and its torch package (4.2 and 0.13 from conda-forge):
#
#   Rscript write.R WEIGHT.pt BIAS.pt
#
# The arguments are what LibTorch's torch::save writes for the tests' two tensors. They stand in for
# the package's one call into its C++ library, which conda-forge's build does not include.
library(torch)
archives <- commandArgs(trailingOnly = TRUE)
assignInNamespace("cpp_tensor_save", ns = "torch", function(x, base64) {
  bytes <- readBin(x, "raw", file.size(x))
  if (base64) gsub("\n", "", jsonlite::base64_enc(bytes)) else bytes
})
tensor <- function(path) structure(list2env(list(ptr = path)), class = "torch_tensor")
state <- list(weight = tensor(archives[1]), inner.bias = tensor(archives[2]))

# A module is saved whole, with its environments, closures and byte code.
module <- nn_module(forward = compiler::cmpfun(function(x) for (i in 1:2) x <- x + i),
                    state_dict = function() state)()

save <- function(object, name, version) {
  options(torch.serialization_version = version)
  torch_save(object, paste0(name, ".rds"))
}
save(module, "module-1", 1)
save(module, "module-2", 2)
save(state, "list-2-plain", 2)
# This release of torch_save ignores its `compress` argument, so R compresses these again.
saveRDS(readRDS("module-2.rds"), "module-2-xz.rds", compress = "xz")
plain <- readRDS("list-2-plain.rds")
saveRDS(plain, "list-2-bzip2.rds", compress = "bzip2")
saveRDS(plain, "list-2-plain.rds", compress = FALSE)
save(state$weight, "tensor-2", 2)
saveRDS(data.frame(x = 1:3, y = letters[1:3]), "data-frame.rds")
