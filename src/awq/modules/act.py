from saliq.layers.activations import ScaledActivation

__all__ = ["ScaledActivation"]
