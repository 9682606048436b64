// The kernels of the example, and of `async-ccl bench`. Each covers all n elements on any grid.
// kernels.ptx is made from this file: see docs/cuda.md.

#define FOR_EACH(i, n) \
    for (unsigned long long i = 1ull * blockIdx.x * blockDim.x + threadIdx.x; i < n; \
         i += 1ull * gridDim.x * blockDim.x)

// Stands for a layer's backward pass: its time grows with `rounds`.
extern "C" __global__ void churn(float* data, unsigned long long n, unsigned rounds) {
    FOR_EACH(i, n) {
        float x = data[i];
        for (unsigned round = 0; round < rounds; ++round) {
            x = x * 0.5f + 1.0f;
        }
        data[i] = x;
    }
}

extern "C" __global__ void scale(float* data, float factor, unsigned long long n) {
    FOR_EACH(i, n) {
        data[i] *= factor;
    }
}
