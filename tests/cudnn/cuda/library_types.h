/* Stands in for CUDA's header, of which cuDNN's needs only this type. */
typedef int libraryPropertyType;
