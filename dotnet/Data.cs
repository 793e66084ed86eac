using static OnnxGrad.Native;

namespace OnnxGrad;

/// <summary>Samples to train, evaluate or predict on. A path or <see cref="Tensors"/> converts to it.</summary>
public sealed class Data
{
    /// <summary>A file of arrays, a table, texts or images, as the command takes them.</summary>
    public Data(string path, DataOptions? options = null) => Open = () =>
    {
        using var chosen = Options.Open(options);
        Check(onnxgrad_data_from_path(path, chosen, out var handle));
        return handle;
    };

    /// <summary>Whole arrays with one row for each sample, under the inputs' names and "labels".</summary>
    public Data(Tensors arrays) => Open = () =>
    {
        Check(onnxgrad_data_from_tensors(arrays.Handle, out var handle));
        return handle;
    };

    internal Func<DataHandle> Open { get; }

    /// <inheritdoc cref="Data(string, DataOptions)"/>
    public static implicit operator Data(string path) => new(path);

    /// <inheritdoc cref="Data(Tensors)"/>
    public static implicit operator Data(Tensors arrays) => new(arrays);
}
