using System.Runtime.ExceptionServices;
using System.Runtime.InteropServices;

namespace OnnxGrad;

/// <summary>
/// A delegate that C calls back through a context. An exception cannot pass through C, so it is kept
/// until the call has returned.
/// </summary>
internal sealed class Callback<T> : IDisposable
{
    private readonly Action<T> action;
    private GCHandle self;
    private ExceptionDispatchInfo? failure;

    public Callback(Action<T> action)
    {
        this.action = action;
        self = GCHandle.Alloc(this);
    }

    public nint Context => GCHandle.ToIntPtr(self);

    /// <summary>Returns whether the work may go on.</summary>
    public static bool Call(nint context, Func<T> argument)
    {
        var callback = (Callback<T>)GCHandle.FromIntPtr(context).Target!;
        try
        {
            if (callback.failure is null) callback.action(argument());
        }
        catch (Exception exception)
        {
            callback.failure = ExceptionDispatchInfo.Capture(exception);
        }
        return callback.failure is null;
    }

    /// <summary>Throws the delegate's exception, or else the call's error.</summary>
    public void Check(nint error, CancellationToken token)
    {
        if (failure is not null) Native.onnxgrad_error_release(error);
        failure?.Throw();
        Native.Check(error, token);
    }

    public void Dispose() => self.Free();
}
