using System.Buffers;
using System.Collections;
using System.Runtime.InteropServices;
using static OnnxGrad.Native;

namespace OnnxGrad;

/// <summary>Row-major tensors by name: a batch, outputs, weights or gradients. It lists their names.</summary>
public sealed unsafe class Tensors : IEnumerable<string>, IDisposable
{
    /// <summary>ONNX's numbers for the types of elements.</summary>
    private static readonly Dictionary<Type, int> Types = new()
    {
        [typeof(float)] = 1, [typeof(byte)] = 2, [typeof(sbyte)] = 3, [typeof(ushort)] = 4,
        [typeof(short)] = 5, [typeof(int)] = 6, [typeof(long)] = 7, [typeof(bool)] = 9,
        [typeof(Half)] = 10, [typeof(double)] = 11, [typeof(uint)] = 12, [typeof(ulong)] = 13,
    };

    /// <summary>A span does not keep this alive, so once there is one, only Dispose frees the memory.</summary>
    private GCHandle viewed;

    /// <summary>An empty set.</summary>
    public Tensors()
    {
        Check(onnxgrad_tensors_create(out var handle));
        Handle = handle;
    }

    internal Tensors(TensorsHandle handle) => Handle = handle;

    internal TensorsHandle Handle { get; }

    /// <summary>
    /// Adds a tensor, or replaces it. The values are not copied: each later call reads them as they
    /// then are, and they must not change during one.
    /// </summary>
    public void Add<T>(string name, ReadOnlyMemory<T> values, params long[] shape) where T : unmanaged
    {
        int type = NumberOf<T>();
        MemoryHandle pin = values.Pin();
        fixed (long* sizes = shape)
        {
            Check(onnxgrad_tensors_borrow(Handle, name, type, sizes, (nuint)shape.Length, pin.Pointer,
                (nuint)values.Length * (nuint)sizeof(T), &Unpin, GCHandle.ToIntPtr(GCHandle.Alloc(pin))));
        }
    }

    /// <inheritdoc cref="Add{T}(string, ReadOnlyMemory{T}, long[])"/>
    public void Add<T>(string name, T[] values, params long[] shape) where T : unmanaged =>
        Add(name, new ReadOnlyMemory<T>(values), shape);

    /// <summary>A tensor's elements, with no copy. They last until it is replaced or this is disposed.</summary>
    public ReadOnlySpan<T> Get<T>(string name) where T : unmanaged
    {
        Check(onnxgrad_tensors_get(Handle, name, out int type, out _, out _, out void* data, out nuint bytes));
        if (type != NumberOf<T>())
        {
            string held = Types.FirstOrDefault(each => each.Value == type).Key?.Name ?? $"ONNX's type {type}";
            throw new InvalidCastException($"\"{name}\" holds {held}, and not {typeof(T).Name}");
        }
        if (!viewed.IsAllocated) viewed = GCHandle.Alloc(Handle);
        return new(data, checked((int)(bytes / (nuint)sizeof(T))));
    }

    /// <summary>A tensor's size along each axis.</summary>
    public long[] Shape(string name)
    {
        Check(onnxgrad_tensors_get(Handle, name, out _, out long* sizes, out nuint rank, out _, out _));
        long[] shape = new ReadOnlySpan<long>(sizes, (int)rank).ToArray();
        GC.KeepAlive(Handle);
        return shape;
    }

    /// <inheritdoc/>
    public IEnumerator<string> GetEnumerator()
    {
        Check(onnxgrad_tensors_names(Handle, out var names));
        return Take(names).AsEnumerable().GetEnumerator();
    }

    IEnumerator IEnumerable.GetEnumerator() => GetEnumerator();

    /// <inheritdoc/>
    public void Dispose()
    {
        if (viewed.IsAllocated) viewed.Free();
        Handle.Dispose();
    }

    /// <summary>Reads float64 scalars, or each one's element at an index.</summary>
    internal Dictionary<string, double> Numbers(int index = 0) =>
        this.ToDictionary(name => name, name => Get<double>(name)[index]);

    private static int NumberOf<T>() => Types.TryGetValue(typeof(T), out int number)
        ? number
        : throw new NotSupportedException($"a tensor cannot hold {typeof(T).Name}");

    [UnmanagedCallersOnly]
    private static void Unpin(nint context)
    {
        var owner = GCHandle.FromIntPtr(context);
        ((MemoryHandle)owner.Target!).Dispose();
        owner.Free();
    }
}
