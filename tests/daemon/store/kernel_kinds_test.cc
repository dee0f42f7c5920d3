#include "daemon/store/kernel_kinds.h"

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

TEST(KernelKinds, LibrariesCommunicateUnderManyNames) {
  for (const char* name : {
           "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE",
           "nccl_all_reduce_ring_kernel",
           "nccldevkernel_sendrecv",
           "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
           "_ZN12_GLOBAL__N_126one_shot_all_reduce_kernelIfLi16ELi2EEEvPPT_",
           "two_shot_all_reduce_kernel_inplace<float, 16, 2>",
           "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
           "_Z35userbuffers_fp16_sum_inplace_gpu_rwILi2EEvi",
           "kuserbuffers_pushrecv",
           "void dpsk::ep::internode::dispatch<false, 8>(int4*)",
           "_ZN4dpsk2ep9internode7combineILb0ELi8EEEvPi",
           "void deep_ep::intranode::notify_dispatch<8>(int const*)",
           "void vllm::cross_device_reduce_1stage<__half, 4>(vllm::RankData*)",
           "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<(Pattern)1, half>(P)",
           "void tensorrt_llm::kernels::twoShotAllReduceKernel<half, 8>(tensorrt_llm::kernels::AllReduceParams)",
           "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
           "void mscclpp::executionKernel<float>(int)",
           "allreduce2",
           "void stream_executor::gpu::RaggedAllToAllKernelImpl<8l>(void const*)",
           "stream_executor::gpu::MultiGpuBarrierKernelImpl",
       }) {
    EXPECT_EQ(KindOfKernel(name, {}), KernelKind::kCommunication) << name;
  }
}

TEST(KernelKinds, ComputeKernelsMayBorrowTheirWords) {
  for (const char* name : {
           "triton_poi_fused_all_reduce_wait_tensor_3",
           "triton_red_fused__to_copy_all_gather_into_tensor_0",
           "input_reduce_scatter_fusion",
           "small_reduce_kernel",
           "sync_clear_kernel",
           "deep_epilogue_kernel",
           "deepep_permute_triton_kernel",
           "block_all_reduce_sum_f32_kernel",
           "multimemory_pool_init",
           "gemm_allreduce_sm100",
           "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
           "void softmax_kernel<flash::Allreduce<4> >(float*)",
           "void tensorrt_llm::kernels::rms_norm_kernel<half>(tensorrt_llm::kernels::AllReduceParams)",
           "_ZN10flashinfer16trtllm_allreduce15rms_norm_kernelEPf",
           "void mscclpp::megamoe::detail::megaMoe<false>()",
       }) {
    EXPECT_EQ(KindOfKernel(name, {}), KernelKind::kCompute) << name;
  }
}

TEST(KernelKinds, APatternMatchesAPartAndADecisionTheWholeName) {
  const CommunicationNames names{{"my_ring"}, {{"stage_a", true}, {"my_ring_setup", false}}};
  EXPECT_EQ(KindOfKernel("void my_ring_step<4>()", names), KernelKind::kCommunication);
  EXPECT_EQ(KindOfKernel("my_ring_setup", names), KernelKind::kCompute);
  EXPECT_EQ(KindOfKernel("stage_a", names), KernelKind::kCommunication);
  EXPECT_EQ(KindOfKernel("stage_a_prologue", names), KernelKind::kCompute);
}

}  // namespace
}  // namespace ndtrace
