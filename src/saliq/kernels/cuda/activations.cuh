// `KIND` is an `Activation`.
template <int KIND> INLINE float activated(float x) {
    const float inner = KIND == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    return __fdividef(x, 1 + __expf(-inner));
}
