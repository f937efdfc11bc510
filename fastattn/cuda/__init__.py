"""The GPU path. Nothing here is public: the operators come here when given GPU arrays."""
