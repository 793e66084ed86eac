using System.Collections;
using System.Globalization;

namespace OnnxGrad;

/// <summary>Options for one kind of call. One that is null has the library's default.</summary>
public abstract class Options
{
    private readonly Dictionary<string, object?> values = [];

    private protected Options() { }

    private protected object? this[string key]
    {
        get => values.GetValueOrDefault(key);
        set => values[key] = value;
    }

    internal static OptionsHandle Open(Options? options)
    {
        Native.Check(Native.onnxgrad_options_create(out var handle));
        foreach (var (key, value) in options?.values ?? [])
        {
            foreach (object? each in value is IEnumerable list and not string ? list : new[] { value })
            {
                string? text = each is bool flag
                    ? (flag ? "true" : "false")
                    : Convert.ToString(each, CultureInfo.InvariantCulture);
                if (each is not null) Native.Check(Native.onnxgrad_options_set(handle, key, text!));
            }
        }
        return handle;
    }
}
