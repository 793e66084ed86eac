// What surrounds each call of the C interface: its errors, its text and its handles.
using System.Runtime.InteropServices;
using System.Runtime.InteropServices.Marshalling;
using System.Text;

namespace OnnxGrad;

/// <summary>A failure of the library. Its message names the file, the node and the cause.</summary>
/// <param name="message">What went wrong.</param>
public sealed class OnnxGradException(string message) : Exception(message);

/// <summary>What concerns the whole library.</summary>
public static class Library
{
    /// <summary>Such as "0.1.0".</summary>
    public static string Version => Marshal.PtrToStringUTF8(Native.onnxgrad_version())!;

    /// <summary>0 restores the default, which is the cores that the process may use.</summary>
    public static void SetThreads(int count) => Native.Check(Native.onnxgrad_set_threads(count));
}

internal static unsafe partial class Native
{
    private const int Cancelled = 2, OutOfMemory = 3;

    /// <summary>Throws an error, unless it is null, and releases it.</summary>
    internal static void Check(nint error, CancellationToken token = default)
    {
        if (error == 0) return;
        int code = onnxgrad_error_code(error);
        string message = Marshal.PtrToStringUTF8(onnxgrad_error_message(error))!;
        onnxgrad_error_release(error);
        throw code switch
        {
            Cancelled => new OperationCanceledException(token),
            OutOfMemory => new InsufficientMemoryException(message),
            _ => new OnnxGradException(message),
        };
    }

    // These three release the handle.

    internal static T[] Take<T>(BytesHandle bytes) where T : unmanaged
    {
        using (bytes)
        {
            int count = checked((int)(onnxgrad_bytes_size(bytes) / (nuint)sizeof(T)));
            return new ReadOnlySpan<T>((void*)onnxgrad_bytes_data(bytes), count).ToArray();
        }
    }

    internal static string TakeText(BytesHandle bytes) => Encoding.UTF8.GetString(Take<byte>(bytes));

    internal static string[] Take(NamesHandle names)
    {
        using (names)
        {
            return [.. Enumerable.Range(0, (int)onnxgrad_names_count(names))
                .Select(index => Marshal.PtrToStringUTF8(onnxgrad_names_at(names, (nuint)index))!)];
        }
    }
}

/// <summary>A new one stands for NULL.</summary>
internal abstract class Handle() : SafeHandle(0, ownsHandle: true)
{
    public override bool IsInvalid => handle == 0;

    protected abstract void Release(nint own);

    protected override bool ReleaseHandle()
    {
        Release(handle);
        return true;
    }
}

/// <summary>Refuses a text that C would cut short.</summary>
[CustomMarshaller(typeof(string), MarshalMode.Default, typeof(Utf8))]
internal static unsafe class Utf8
{
    public static byte* ConvertToUnmanaged(string? text) => text?.Contains('\0') == true
        ? throw new ArgumentException("a text must not hold the character NUL")
        : Utf8StringMarshaller.ConvertToUnmanaged(text);

    public static string? ConvertToManaged(byte* text) => Utf8StringMarshaller.ConvertToManaged(text);

    public static void Free(byte* text) => Utf8StringMarshaller.Free(text);
}
